import pytest

from beam_llm.core import storage
from tests.support import discovery

TABLES = "/bigquery/v2/projects/p/datasets/d/tables"


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        (("storage", "PUT", "/storage/v1/b/b/o/x/compose"), "has no method"),
        (("storage", "GET", "/storage/v1/b/b/o?prefx=a"), "does not take prefx"),
        (("storage", "GET", "/storage/v1/b/b/o?maxResults=many"), "cannot be 'many'"),
        (("storage", "GET", "/storage/v1/b"), "needs .'project'"),
        (
            ("storage", "POST", "/storage/v1/b/b/o/x/compose", '{"sourceObjects": [{"nam": 1}]}'),
            "no field nam",
        ),
        (("bigquery", "POST", TABLES, '{"schema": {"fields": {}}}'), "fields cannot be"),
        (("dataflow", "POST", "/v1b3/projects/p/locations/r/jobs", '{"type": "BATCH"}'), "type cannot be"),
        (
            (
                *("storage", "POST", "/batch/storage/v1"),
                "--b\n\nDELETE /storage/v1/b/b/o/x?force=1 HTTP/1.1\n\n\n--b--",
                "multipart/mixed; boundary=b",
            ),
            "objects.delete does not take force",
        ),
    ],
)
def test_the_check_refuses_what_the_service_would(request_, message):
    with pytest.raises(discovery.Invalid, match=message):
        discovery.check_request(*request_)


def test_every_test_of_the_emulators_is_watched(gcs, request):
    storage.write(f"{gcs}/file", b"a")
    assert "storage.objects.insert" in [call.method for call in request.getfixturevalue("checked_requests")]
