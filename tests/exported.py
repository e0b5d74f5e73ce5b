"""Run an exported file as its user would, from nothing but its own description."""

import json

import numpy as np
import onnxruntime
import pandas as pd


def opened(path):
    session = onnxruntime.InferenceSession(path)
    return session, json.loads(session.get_modelmeta().custom_metadata_map["consilience"])


def inputs_of(about, table):
    """Turn the columns `name` and `name.field` into the graph's inputs."""
    inputs = {}
    for source in about["sources"]:
        name, fields = source["name"], source["fields"]
        headers = [name] if name in table else [f"{name}.{field}" for field in fields]
        columns = table[headers] if headers[0] in table else table[[f"{name}.#{at}" for at in range(len(fields))]]
        if "states" in source:
            codes = pd.Index(source["states"], dtype=object).get_indexer(columns.iloc[:, 0].astype(object))
            columns = columns.assign(**{headers[0]: np.where(codes >= 0, codes, np.nan)})
        inputs[name] = columns.to_numpy(np.float32, na_value=np.nan)
    return inputs
