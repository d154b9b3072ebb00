# A fleet on one machine. docs/fleet.md has the three commands that start it.
x-node: &node
  build: .
  environment:
    HLOKILN_REDIS_URL: redis://:${REDIS_PASSWORD:?set REDIS_PASSWORD to letters and digits}@redis:6379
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
    healthcheck:
      disable: true # A worker has no port to check. The API's /stats counts the live workers.

  # Redis publishes no port, because anyone who can write to Redis can run code on every client.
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
