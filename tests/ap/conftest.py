from tests.ap.fixtures import cells, reference_loader

__all__ = ["cells", "reference_loader"]
