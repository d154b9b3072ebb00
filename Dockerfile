FROM python:3.12-slim AS build
RUN python -m venv /opt/hlokiln
WORKDIR /source
COPY pyproject.toml README.md ./
COPY hlokiln hlokiln
COPY emitters emitters
COPY service service
RUN /opt/hlokiln/bin/pip install --no-cache-dir '.[stablehlo]'

FROM python:3.12-slim
RUN useradd --uid 10001 hlokiln && install -d -o hlokiln -m 700 /data
COPY --from=build /opt/hlokiln /opt/hlokiln
ENV PATH=/opt/hlokiln/bin:$PATH
ENV HLOKILN_HOST=0.0.0.0 HLOKILN_PORT=8000 HLOKILN_DATA_DIR=/data HLOKILN_LOG_FORMAT=json
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --start-period=30s \
    CMD ["python", "-c", "import os, urllib.request; urllib.request.urlopen('http://127.0.0.1:' + os.environ['HLOKILN_PORT'] + '/readyz')"]
ENTRYPOINT ["hlokiln"]
CMD ["serve"]
