from django.db import migrations, models


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Product",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("price", models.DecimalField(decimal_places=2, max_digits=10)),
                ("released_on", models.DateField(blank=True, null=True)),
                ("sku", models.CharField(max_length=40, unique=True, verbose_name="SKU")),
            ],
            options={
                "abstract": False,
            },
        ),
        migrations.CreateModel(
            name="StagedProduct",
            fields=[
                (
                    "id",
                    models.BigAutoField(
                        auto_created=True, primary_key=True, serialize=False, verbose_name="ID"
                    ),
                ),
                ("name", models.CharField(max_length=200)),
                ("price", models.DecimalField(decimal_places=2, max_digits=10)),
                ("released_on", models.DateField(blank=True, null=True)),
                ("sku", models.CharField(max_length=40, verbose_name="SKU")),
                ("workflow_id", models.BigIntegerField()),
            ],
            options={
                "constraints": [
                    models.UniqueConstraint(fields=("workflow_id", "sku"), name="staged_once")
                ],
            },
        ),
    ]
