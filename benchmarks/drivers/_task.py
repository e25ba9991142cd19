from django.tasks import task

from driver import run_job


@task
def job(i: int) -> None:
    run_job(i)
