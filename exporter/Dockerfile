# The watcher alone. Build it from the repository's root: docker build -f exporter/Dockerfile .
ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
WORKDIR /source
COPY constraints.txt ./
COPY exporter/pyproject.toml ./
COPY exporter/tokometer_exporter tokometer_exporter
RUN python -m venv /opt/tokometer \
    && /opt/tokometer/bin/pip install --no-cache-dir --constraint constraints.txt .

FROM ${PYTHON_IMAGE}
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home tokometer && install --directory --owner tokometer /state
COPY --from=build /opt/tokometer /opt/tokometer
ENV PATH=/opt/tokometer/bin:$PATH XDG_STATE_HOME=/state TOKOMETER_HOST=0.0.0.0 TOKOMETER_PORT=8100
USER 10001
VOLUME /state
EXPOSE 8100
# /health answers 503 while the engine is down, which a restart of the watcher would not mend.
HEALTHCHECK --interval=10s --timeout=5s --start-period=1m \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TOKOMETER_PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status not in (200, 503))"]
ENTRYPOINT ["tokometer-exporter"]
CMD ["watch"]
