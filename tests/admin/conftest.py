import pytest
from django.contrib.auth.models import Permission


@pytest.fixture
def staff(client, django_user_model):
    """Logs in a member of staff who has just these permissions."""

    def log_in(*codenames):
        user, _ = django_user_model.objects.get_or_create(username="staff", is_staff=True)
        wanted = Permission.objects.filter(content_type__app_label="queuety")
        user.user_permissions.set([wanted.get(codename=codename) for codename in codenames])
        client.force_login(user)
        return client

    return log_in
