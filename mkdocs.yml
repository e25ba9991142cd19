site_name: queuety
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
exclude_docs: |
  *.py
  __pycache__
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/public_api.py]
            filters: ["!^_", "!^OUTCOMES$"]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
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
      - api.md
      - reference.md
      - guarantees.md
      - benchmarks.md
  - Contributing:
      - contributing.md
      - architecture.md
