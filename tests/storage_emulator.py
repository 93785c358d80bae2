"""Serves `gs://bucket` from memory on a loopback port, with gcp-storage-emulator."""

import http.server
import sys
from http import HTTPStatus

from gcp_storage_emulator.handlers import objects
from gcp_storage_emulator.server import create_server

download = objects.download


def download_with_generation(request, response, storage, *args, **options):
    """Cloud Storage sends this header and TensorStore needs it, but the emulator leaves it out."""
    download(request, response, storage, *args, **options)
    if response.status != HTTPStatus.NOT_FOUND:
        stored = storage.get_file_obj(request.params["bucket_name"], request.params["object_id"])
        response["x-goog-generation"] = stored["generation"]


if __name__ == "__main__":
    objects.download = download_with_generation
    http.server.HTTPServer.request_queue_size = 256  # TensorStore opens many connections at once
    create_server("127.0.0.1", int(sys.argv[1]), in_memory=True, default_bucket="bucket").run()
