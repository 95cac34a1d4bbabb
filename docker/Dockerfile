# docker build --file docker/Dockerfile --target gpu|cpu .
FROM python:3.14.8-slim-bookworm AS base


# Dependencies and source are separate layers, so a change to the source does not reinstall torch.
FROM base AS installer
WORKDIR /source
COPY constraints.txt pyproject.toml ./
COPY docker/install.sh docker/
RUN docker/install.sh installer /opt/quantmill

FROM installer AS dependencies-gpu
RUN docker/install.sh gpu /opt/quantmill

FROM installer AS dependencies-cpu
RUN docker/install.sh cpu /opt/quantmill

FROM installer AS package
COPY . .
RUN docker/install.sh package /opt/quantmill


FROM base AS runtime
# Triton compiles its launcher with gcc at first use, and emulating CUDA needs g++. Both need Python's headers, which
# the base image has. tini forwards signals and reaps the orphaned processes of a killed job.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends "g++=4:12.2.0-*" "libc6-dev=2.36-*" "tini=0.19.0-*" \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --user-group --no-create-home --home-dir /var/lib/quantmill quantmill \
    && install --directory --owner quantmill --group quantmill --mode 700 /var/lib/quantmill
COPY docker/healthcheck.py /opt/healthcheck.py
# The caches are outside QUANTMILL_DATA_DIR, so a job's source or output path cannot refer to them.
ENV PATH=/opt/quantmill/bin:$PATH \
    QUANTMILL_HOST=0.0.0.0 \
    QUANTMILL_DATA_DIR=/var/lib/quantmill/data \
    QUANTMILL_CACHE_DIR=/var/lib/quantmill/cache/quantmill \
    NUMBA_CACHE_DIR=/var/lib/quantmill/cache/numba \
    TRITON_CACHE_DIR=/var/lib/quantmill/cache/triton \
    HF_HOME=/var/lib/quantmill/cache/huggingface
USER 10001:10001
WORKDIR /var/lib/quantmill
VOLUME /var/lib/quantmill
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=5m CMD ["python", "/opt/healthcheck.py"]
ENTRYPOINT ["tini", "--", "quantmill"]
CMD ["serve"]


FROM runtime AS cpu
COPY --from=dependencies-cpu /opt/quantmill /opt/quantmill
COPY --from=package /opt/quantmill /opt/quantmill

FROM runtime AS gpu
COPY --from=dependencies-gpu /opt/quantmill /opt/quantmill
COPY --from=package /opt/quantmill /opt/quantmill
ENV QUANTMILL_REQUIRE_GPU=true \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
