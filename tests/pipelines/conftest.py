from tests.dataflow.support import cloud, dataflow, project, shared_inputs

__all__ = ["cloud", "dataflow", "project", "shared_inputs"]
