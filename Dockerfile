ARG PYTHON_IMAGE=python:3.11-slim-bookworm

FROM ${PYTHON_IMAGE} AS build
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*
# uv can install a project's dependencies without the project.
RUN pip install --no-cache-dir 'uv>=0.8,<1' && python -m venv /opt/tokometer
ENV VIRTUAL_ENV=/opt/tokometer UV_COMPILE_BYTECODE=1 UV_NO_CACHE=1 PIP_NO_CACHE_DIR=1
WORKDIR /source

# Dependencies come first, so that a change to the source does not install them again.
COPY constraints.txt ./
COPY install install
# A build sees no GPU, so it must be told.
ARG TORCH_BACKEND=cpu
RUN /opt/tokometer/bin/python -m install.pytorch ${TORCH_BACKEND}
COPY pyproject.toml ./
ARG EXTRA
RUN uv pip install --constraints constraints.txt --requirements pyproject.toml ${EXTRA:+--extra $EXTRA}
COPY README.md ./
COPY kernels kernels
COPY exporter/tokometer_exporter exporter/tokometer_exporter
COPY server server
RUN uv pip install --no-deps --build-constraints constraints.txt .

FROM ${PYTHON_IMAGE}
ARG TORCH_BACKEND=cpu
# Triton compiles its launchers when the server starts.
RUN if [ "${TORCH_BACKEND}" != cpu ]; then \
      apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev && rm -rf /var/lib/apt/lists/*; \
    fi
# KubeRay's probes call wget, and it may start Ray from a login shell, which resets PATH.
ARG EXTRA
RUN if [ "$EXTRA" = ray ]; then \
        apt-get update && apt-get install --yes --no-install-recommends wget && rm -rf /var/lib/apt/lists/* \
        && echo 'PATH=/opt/tokometer/bin:$PATH' > /etc/profile.d/tokometer.sh; \
    fi
# A new volume takes its owner from the folder that it covers.
RUN useradd --uid 10001 --create-home tokometer && install --directory --owner tokometer /models /state
COPY --from=build /opt/tokometer /opt/tokometer
ENV PATH=/opt/tokometer/bin:$PATH HF_HOME=/models XDG_STATE_HOME=/state TOKOMETER_HOST=0.0.0.0 TOKOMETER_PORT=8000
USER 10001
VOLUME /models /state
EXPOSE 8000
# /health answers 503 until the model has downloaded and loaded.
HEALTHCHECK --interval=10s --timeout=5s --start-period=15m \
    CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['TOKOMETER_PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
ENTRYPOINT ["tokometer"]
CMD ["serve"]
