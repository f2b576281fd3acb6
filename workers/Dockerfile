# Build from the project's root:
#   docker build -f workers/Dockerfile --target reports -t dagdispatch-reports .

# The dispatcher and the dashboard run this one, and each pool adds its code to it.
FROM python:3.11-slim AS base
RUN apt-get update \
    && apt-get install -y --no-install-recommends tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home dagdispatch \
    && install -d -o dagdispatch -g dagdispatch /srv/tasks
RUN --mount=target=/project pip install --no-cache-dir /project
WORKDIR /srv/tasks
USER 10001
# An init process reaps what tasks leave behind, and passes SIGTERM to the worker alone.
ENTRYPOINT ["tini", "--"]
CMD ["dagdispatch", "--help"]

FROM base AS default
COPY workers/tasks.py workers/example.yaml ./

FROM base AS reports
USER root
RUN --mount=source=workers/reports/requirements.txt,target=/requirements.txt \
    pip install --no-cache-dir -r /requirements.txt
USER 10001
COPY workers/reports/pages.py ./
