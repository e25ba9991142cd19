from django.contrib import admin

from example_project.catalogue.models import Product

admin.site.register(Product, list_display=("sku", "name", "price", "released_on"))
