"""Fixtures that collect the OpenTelemetry spans of a test."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ALWAYS_ON, Sampler


class Switch(Sampler):
    """A process has one provider for good, so other tests run with it switched off."""

    sampler = ALWAYS_OFF

    def should_sample(self, *args, **kwargs):
        return self.sampler.should_sample(*args, **kwargs)

    def get_description(self):
        return "switch"


@pytest.fixture(scope="session")
def provider():
    switch, exporter = Switch(), InMemorySpanExporter()
    provider = TracerProvider(sampler=switch)
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    trace.set_tracer_provider(provider)
    return switch, exporter


@pytest.fixture
def spans(provider):
    switch, exporter = provider
    exporter.clear()
    switch.sampler = ALWAYS_ON
    yield lambda start="": [span for span in exporter.get_finished_spans() if span.name.startswith(start)]
    switch.sampler = ALWAYS_OFF
