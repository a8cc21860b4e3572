# `make docs` copies the tracked files to docs_dir, since the pages link to results and sources.
site_name: tramlab
docs_dir: out/pages-source
site_dir: out/pages
use_directory_urls: false
strict: true
validation:
  anchors: warn
nav:
  - README.md
  - Tutorials: [docs/tutorial-optimizer.md, docs/tutorial-effect.md]
  - Models: [docs/fitting.md, docs/supports.md, docs/files.md]
  - Optimizers: [docs/recipes.md, docs/torch-optimizers.md, docs/plugins.md, docs/ranking.md]
  - Measuring: [docs/missions.md, docs/suites.md, docs/python.md, docs/research.md, docs/results.md]
  - Reference: [docs/glossary.md, docs/api.md, docs/architecture.md, CHANGELOG.md]
