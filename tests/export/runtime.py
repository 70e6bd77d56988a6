"""Running an exported file as a device would."""

import numpy as np
import onnx
import onnxruntime


def run(path, columns):
    """The outputs by name, in their order. `columns` may hold more than the file takes."""
    onnx.checker.check_model(path, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    feed = {each.name: _typed(columns[each.name], each.type) for each in session.get_inputs()}
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def _typed(column, kind):
    if kind == "tensor(string)":
        return np.array([str(each) if each == each and each else "" for each in column], object)
    return np.asarray(column, kind[7:-1].replace("float", "float32"))


def assert_predicts_alike(result, path, table, tolerance=1e-5):
    """Rows that are unfamiliar to the model have wider predictions in BayGO alone."""
    expected, found = (answer := result.predict(table)).columns(), run(path, table)
    familiar = expected.get("unfamiliar", np.zeros(len(found[next(iter(found))]))) != 1
    assert familiar.mean() > 0.5
    if "class" in expected:
        assert next(iter(found)) == "class"
        assert (found["class"] == [each or "" for each in expected["class"]]).mean() >= 0.999
        wanted = np.column_stack([each for name, each in expected.items() if name[:2] == "p("])
        np.testing.assert_allclose(found["probabilities"][familiar], wanted[familiar], 0, tolerance)
    else:
        assert next(iter(found)) == "mean"
        np.testing.assert_allclose(found["mean"], answer.prediction.mean, tolerance, tolerance)
    if "sd" in found:
        np.testing.assert_allclose(found["sd"][familiar], expected["sd"][familiar], tolerance)
    return found
