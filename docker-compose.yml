# A fleet on one machine. docs/operations.md has the rest.
#
#   (umask 077; printf 'REDIS_PASSWORD=%s\nDASHBOARD_TOKEN=%s\n' \
#       "$(openssl rand -hex 24)" "$(openssl rand -hex 24)" > .env)
#   docker compose up --build --wait --scale worker=3
#   docker compose exec worker dagdispatch submit example.yaml
name: dagdispatch

x-password: &password ${REDIS_PASSWORD:?put it in .env, as the top of docker-compose.yml shows}

x-environment: &environment
  DAGDISPATCH_REDIS_URL: redis://:${REDIS_PASSWORD:-}@redis:6379/0
  DAGDISPATCH_LOG_FORMAT: ${LOG_FORMAT:-text}

x-process: &process
  build: &build {context: ., dockerfile: workers/Dockerfile, target: base}
  environment: *environment
  # For an object store: DAGDISPATCH_STORAGE and its credentials. Without it, storage is Redis.
  env_file: [&storage {path: storage.env, required: false}]
  depends_on:
    redis: {condition: service_healthy}
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  healthcheck:
    test:
      - CMD
      - python
      - -c
      - from urllib.request import urlopen; urlopen("http://127.0.0.1:8080/readyz")
    interval: 10s
    timeout: 10s
    start_period: 30s

x-pool: &pool
  <<: *process
  command: [dagdispatch, worker, --health-port, "8080"]
  # SIGTERM lets running tasks finish. Those that outlast this are killed, and run again.
  stop_grace_period: 1h

services:
  redis:
    image: redis:7.2
    command:
      - redis-server
      - --requirepass
      - *password
      - --appendonly
      - "yes"
      - --maxmemory-policy
      - noeviction
    environment:
      REDISCLI_AUTH: *password
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]
    restart: unless-stopped
    healthcheck:
      test: [CMD, redis-cli, -e, ping]
      interval: 2s
      start_period: 2m

  dispatcher:
    <<: *process
    command: [dagdispatch, dispatcher, --metrics-host, 0.0.0.0, --metrics-port, "8080"]

  worker:
    <<: *pool
    build: {<<: *build, target: default}
    env_file: [*storage, workers/default.env]

  reports:
    <<: *pool
    build: {<<: *build, target: reports}
    env_file: [*storage, workers/reports.env]

  dashboard:
    <<: *process
    command: [dagdispatch, dashboard, --host, 0.0.0.0, --port, "8080"]
    environment:
      <<: *environment
      DAGDISPATCH_DASHBOARD_TOKEN: ${DASHBOARD_TOKEN:?put it in .env, as the top of docker-compose.yml shows}
    ports: ["127.0.0.1:${DASHBOARD_PORT:-8080}:8080"]

volumes:
  redis:
