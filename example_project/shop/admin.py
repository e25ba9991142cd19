from django.contrib import admin

from example_project.shop.models import Order

admin.site.register(Order)
