# From the repository's root: docker build -f docker/Dockerfile -t tensor-spaces .
ARG BASE=python:3.11-slim

FROM ${BASE} AS build
# PyPI's torch brings several GB of CUDA libraries. Name PyTorch's CPU index to leave them out.
ARG TORCH_INDEX_URL=
ARG TORCH=torch==2.13.0
RUN python -m venv /opt/spaces
RUN /opt/spaces/bin/pip install --no-cache-dir ${TORCH_INDEX_URL:+--index-url $TORCH_INDEX_URL} "$TORCH"
COPY . /src
RUN /opt/spaces/bin/pip install --no-cache-dir /src

FROM ${BASE}
RUN useradd --uid 10001 --create-home spaces
COPY --from=build /opt/spaces /opt/spaces
COPY docker/healthcheck.py /opt/spaces/healthcheck.py
ENV PATH=/opt/spaces/bin:$PATH SPACES_HOST=0.0.0.0 SPACES_PORT=7400
# A number, so that Kubernetes can verify runAsNonRoot.
USER 10001
WORKDIR /home/spaces
EXPOSE 7400
HEALTHCHECK --interval=5s --timeout=5s --start-period=10m CMD ["python", "/opt/spaces/healthcheck.py"]
ENTRYPOINT ["spaces"]
CMD ["serve", "/model"]
