"""Pictures, arrays and labels from files, as the `relayq` command reads them."""

from relayq.data.dataset import Dataset, load
from relayq.data.lines import read_labels
from relayq.data.pictures import decode as read_picture
from relayq.data.sources import find_files

__all__ = ["Dataset", "find_files", "load", "read_labels", "read_picture"]
