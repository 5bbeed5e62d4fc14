"""Run ``bayes-cardio`` as ``python -m bayes_cardio.cli``."""

from bayes_cardio.cli import main

if __name__ == "__main__":
    main()
