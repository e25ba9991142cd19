site_name: queuety
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
extra_css: [manual.css]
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
            members_order: [__all__, source]
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_object_full_path: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
not_in_nav: |
  architecture.md
  contributing.md
nav:
  - index.md
  - Start:
      - install.md
      - getting-started.md
      - choosing.md
      - concepts.md
  - Writing work:
      - jobs.md
      - functions.md
      - workflows.md
      - language.md
      - machines.md
      - schedules.md
      - limits.md
      - typed-values.md
      - streams.md
      - testing.md
  - Keeping time:
      - deadlines.md
      - on-time.md
      - slas.md
  - How-to guides:
      - how-to/approval.md
      - how-to/subscriptions.md
      - how-to/support-sla.md
      - how-to/fan-out.md
      - how-to/agent.md
      - following.md
      - how-to/tenants.md
      - django-tasks.md
      - how-to/from-celery.md
  - In production:
      - production.md
      - deployment.md
      - changing-workflows.md
      - troubleshooting.md
      - retention.md
      - how-to/sentry.md
      - metrics.md
  - Reference:
      - guarantees.md
      - worker.md
      - admin.md
      - command-line.md
      - history.md
      - integrations.md
      - middleware.md
      - reference.md
      - api.md
      - benchmarks.md
