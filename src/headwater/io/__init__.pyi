from ._models import load as load
from ._models import save as save
