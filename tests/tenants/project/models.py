from django_tenants.models import DomainMixin, TenantMixin


class Account(TenantMixin):
    pass


class Domain(DomainMixin):
    pass
