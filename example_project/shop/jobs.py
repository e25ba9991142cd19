"""Work that is one call: a receipt for each order, and a report each morning."""

from datetime import timedelta

from django.conf import settings
from django.core.mail import send_mail

import queuety
from example_project.shop.models import Order, Stock

LOW_STOCK = 3
MAIL_PROVIDER = queuety.Rate(100, per=timedelta(minutes=1), key="mail provider")


@queuety.job(queue="mail", max_attempts=5, rate_limit=MAIL_PROVIDER)
def send_receipt(order_id: int) -> None:
    order = Order.objects.get(pk=order_id)
    send_mail(f"Receipt for order {order.pk}", f"Paid: {order.total()}", None, [order.email])


@queuety.job(queue="mail", rate_limit=MAIL_PROVIDER)
def report_low_stock() -> int:
    low = Stock.objects.filter(available__lte=LOW_STOCK).select_related("product")
    if lines := [f"{stock.product}: {stock.available} left" for stock in low]:
        send_mail("Low stock", "\n".join(lines), None, settings.ORDER_APPROVERS)
    return len(lines)


queuety.schedule("low_stock_report", report_low_stock, cron="0 7 * * MON-FRI", overlap="skip")
