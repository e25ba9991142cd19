site_name: queuety
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - Tutorial: getting-started.md
  - Building:
      - workflows.md
      - functions.md
      - deadlines.md
      - on-time.md
      - language.md
      - jobs.md
      - limits.md
      - tenants.md
      - schedules.md
      - history.md
      - following.md
      - streams.md
      - machines.md
      - integrations.md
      - django-tasks.md
      - testing.md
      - from-celery.md
  - Operating:
      - worker.md
      - deployment.md
      - changing-workflows.md
      - admin.md
      - command-line.md
      - metrics.md
  - Reference:
      - reference.md
      - guarantees.md
      - benchmarks.md
  - Contributing:
      - contributing.md
      - architecture.md
