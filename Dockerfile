# The operator and the sidecar. BASE needs a POSIX shell and Python 3.11 or newer, with venv.
ARG BASE=python:3.12-slim

FROM ${BASE} AS build
WORKDIR /src
COPY requirements.txt ./
RUN python3 -m venv /opt/hyperpod-graceful/venv \
 && /opt/hyperpod-graceful/venv/bin/pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md ./
COPY operator operator
COPY sidecar sidecar
RUN /opt/hyperpod-graceful/venv/bin/pip install --no-cache-dir --no-deps . \
 && /opt/hyperpod-graceful/venv/bin/pip uninstall --yes pip \
 && cp -R sidecar/hyperpod_graceful_patch /opt/hyperpod-graceful/patch \
 && install sidecar/image/* /opt/hyperpod-graceful/venv/bin \
 && chmod -R a+rX /opt/hyperpod-graceful

FROM ${BASE}
# Official Python images ship no bytecode, and a read-only root could not cache it: every start would pay.
RUN python3 -m compileall -q -x 'site-packages|/tests?/|lib2to3' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
COPY --from=build /opt/hyperpod-graceful /opt/hyperpod-graceful
ENV PATH=/opt/hyperpod-graceful/venv/bin:/usr/local/bin:/usr/bin:/bin
USER 65532:65532
ENTRYPOINT ["hyperpod-graceful-entrypoint"]
