from beam_llm.core import storage


def test_a_merge_reads_its_output_on_the_workers(cloud):
    storage.write(cloud.job["output_table"], b'{"prompt": "q0"}\n')
    cloud.describe(table_operation="merge", pk_column="prompt")

    assert any(b"DropUnchanged/ReadOutput" in content for content in cloud.written().values())
