site_name: act
site_description: Agentic Critical Training for LLM agents
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
exclude_docs: "*.py"
hooks: [docs/settings_tables.py]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [., cli, data_builders, kernels]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            show_signature_annotations: true
            separate_signature: true
            show_if_no_docstring: true
            members_order: source
markdown_extensions:
  - attr_list
  - mkdocs-click
  - pymdownx.superfences
  - toc: { permalink: true }
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - index.md
  - tutorial.md
  - tutorial-tools.md
  - Guides:
      - guides/install.md
      - guides/logs.md
      - guides/environments.md
      - guides/tools.md
      - guides/pairs.md
      - guides/questions.md
      - guides/settings.md
      - guides/evaluation.md
      - guides/studies.md
      - guides/runs.md
      - guides/serving.md
      - guides/critics.md
      - guides/resuming.md
      - guides/scaling.md
      - guides/servers.md
      - guides/extending.md
  - Methods:
      - methods/act.md
      - methods/imitation.md
      - methods/rounds.md
      - methods/action-rl.md
      - methods/controls.md
      - methods/lac.md
      - methods/nlac.md
      - methods/critique-grpo.md
      - methods/rl4f.md
  - Benchmarks:
      - benchmarks/alfworld.md
      - benchmarks/scienceworld.md
      - benchmarks/webshop.md
      - benchmarks/babyai.md
  - Results:
      - results/agents.md
      - results/critics.md
      - results/performance.md
  - Reference:
      - reference/terms.md
      - reference/commands.md
      - reference/settings.md
      - reference/api.md
      - reference/models.md
      - reference/kernel.md
  - contributing.md
