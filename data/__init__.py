"""The synthetic example that ships in the wheel as ``bayes_cardio.data``."""
