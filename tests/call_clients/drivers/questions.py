"""What each client asks in the tests of docs/clients.md."""

from pydantic import BaseModel, ConfigDict

CAPITAL = "What is the capital of France?"
WEATHER = "What is the weather in Paris?"


class Capital(BaseModel):
    model_config = ConfigDict(extra="forbid")

    country: str
    capital: str


class Forecast(BaseModel):
    outlook: str
