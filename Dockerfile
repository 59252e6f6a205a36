FROM python:3.12-slim

COPY pyproject.toml README.md requirements-dev.txt celeryconfig.py /src/
COPY scheduler /src/scheduler
COPY workers /src/workers
RUN pip install --no-cache-dir --constraint /src/requirements-dev.txt /src \
    && rm -r /src \
    && useradd --uid 10001 berth \
    && install --directory --owner berth --mode 700 /data

USER berth
ENV BERTH_DATA_DIR=/data OPENBLAS_NUM_THREADS=1
WORKDIR /data
ENTRYPOINT ["berth"]
CMD ["--help"]
