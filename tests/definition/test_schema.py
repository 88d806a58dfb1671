import enum
from datetime import datetime
from decimal import Decimal
from typing import Annotated, Any, Literal

import pytest
from pydantic import AnyUrl, BaseModel, Field, create_model

from workflow.common.errors import DefinitionError
from workflow.definition.answer import AnswerFormat


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    friend: Cat = Field(description="Its friend")


class Home(BaseModel):
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    rent: Decimal = Field(gt=0)
    since: datetime | None = None
    site: AnyUrl
    tags: set[str]
    point: tuple[int, int]
    title: str = "x"
    next_door: "Home | None"


def nodes(node):
    yield node
    members = [*node.get("anyOf", ()), *node.get("properties", {}).values(), *node.get("$defs", {}).values()]
    for member in members + ([node["items"]] if "items" in node else []):
        yield from nodes(member)


def nested(levels):
    model = int
    for level in range(levels):
        model = create_model(f"Level{level}", inner=model)
    return model


def test_a_rich_model_keeps_every_strict_rule():
    schema = AnswerFormat(Home).wire["schema"]
    assert schema["type"] == "object" and set(schema["$defs"]) == {"Cat", "Dog", "Home"}
    assert schema["required"] == list(Home.model_fields)
    for node in nodes(schema):
        assert not node.keys() & {"oneOf", "allOf", "default", "discriminator", "prefixItems", "uniqueItems"}
        assert "$ref" not in node or len(node) == 1
        assert node.get("format") in (None, "date-time") and "(?" not in node.get("pattern", "")
        if node.get("type") == "object":
            assert node["additionalProperties"] is False and node["required"] == list(node["properties"])
    assert schema["properties"]["rent"]["anyOf"][0] == {"type": "number", "exclusiveMinimum": 0}


@pytest.mark.parametrize(
    ("annotation", "message"),
    [
        (dict[str, int], "'outer.value' is an open map"),
        (list[dict], r"'outer.value\[\]' is an open map"),
        (Any, "'outer.value' has no definite"),
        (list, r"'outer.value\[\]' has no definite"),
        (tuple[int, str], "mixed types"),
        (Annotated[int, Field(json_schema_extra={"not": {"const": 1}})], "uses 'not'"),
        (nested(9), "10 levels"),
        (enum.Enum("Many", [f"v{n}" for n in range(1001)]), "1,001 enum values"),
        (enum.StrEnum("Long", [f"v{n:060}" for n in range(251)]), "15,000 characters"),
        (Literal["x" * 120_001], "120,000"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_what_the_api_would_refuse_is_refused_by_field(annotation, message):
    with pytest.raises(DefinitionError, match=message):
        AnswerFormat(create_model("Outer", outer=create_model("Inner", value=annotation)))


def test_limits_are_exact_and_the_top_is_an_object():
    assert AnswerFormat(nested(10)).wire["strict"]
    with pytest.raises(DefinitionError, match="5,001 properties"):
        AnswerFormat(create_model("Wide", **{f"f{n}": int for n in range(5001)}))
    with pytest.raises(DefinitionError, match="object at the top"):
        AnswerFormat(Cat | Dog)
