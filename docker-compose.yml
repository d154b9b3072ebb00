# A fleet on one machine. docs/fleet.md has the commands that start it.
x-node: &node
  build: .
  environment:
    HLOKILN_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}@redis:6379
    HLOKILN_SIGNING_KEY: ${HLOKILN_SIGNING_KEY:-}
    HLOKILN_SIGNED_JOBS_ONLY: ${HLOKILN_SIGNING_KEY:+1}
    HLOKILN_TRUSTED_KEYS: ${HLOKILN_TRUSTED_KEYS:-}
  depends_on:
    redis:
      condition: service_healthy
  init: true
  restart: unless-stopped
  stop_grace_period: 40s

services:
  api:
    <<: *node
    command: [serve, --workers=0, --cache-bytes=4000000000]
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["tokens:/data"]

  worker:
    <<: *node
    command: [worker, --workers=2]
    volumes: ["tokens:/data:ro"] # For the signing key.
    healthcheck:
      disable: true # A worker has no port to check. The API's /stats counts the live workers.

  # Redis publishes no port, because without a signing key, anyone who can write to it can run code on every client.
  redis:
    image: redis:7
    command: [redis-server, --appendonly, "yes", --maxmemory-policy, noeviction, --requirepass, "${REDIS_PASSWORD}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD}
    healthcheck:
      test: [CMD-SHELL, redis-cli ping | grep -q PONG]
      interval: 2s
      retries: 30
    restart: unless-stopped
    volumes: ["redis:/data"]

volumes:
  redis:
  tokens:
