from tests.cluster import ROOT

MODEL = "onnx-community/Kokoro-82M-v1.0-ONNX"
VOICES = ROOT / ".venv-kokoro" / "voices"
"""`make test-engines` fetches them."""
