"""The controls beneath a report. They use core ipywidgets only, which Colab, Kaggle and VS Code show as they are."""
