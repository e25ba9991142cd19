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
nav:
  - index.md
  - Tutorial:
      - getting-started.md
  - How-to guides:
      - how-to/approval.md
      - how-to/subscriptions.md
      - how-to/support-sla.md
      - how-to/fan-out.md
      - how-to/agent.md
      - how-to/status-page.md
      - how-to/tenants.md
      - progress.md
      - testing.md
      - django-tasks.md
      - how-to/from-celery.md
      - deployment.md
      - how-to/containers.md
      - how-to/change-a-workflow.md
      - how-to/sentry.md
      - metrics.md
  - Explanation:
      - concepts.md
      - deadlines.md
      - slas.md
      - on-time.md
      - changing-workflows.md
      - guarantees.md
      - benchmarks.md
  - Reference:
      - workflows.md
      - language.md
      - functions.md
      - typed-values.md
      - machines.md
      - jobs.md
      - limits.md
      - schedules.md
      - following.md
      - streams.md
      - history.md
      - integrations.md
      - middleware.md
      - retention.md
      - worker.md
      - admin.md
      - command-line.md
      - reference.md
      - api.md
  - Contributing:
      - contributing.md
      - architecture.md
