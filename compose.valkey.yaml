# Adds Valkey as the head's store: docker compose -f compose.yaml -f compose.valkey.yaml up. See docs/store.md.
services:
  valkey:
    image: valkey/valkey:9.1
    user: valkey
    command: >-
      valkey-server --bind 0.0.0.0 --requirepass ${VALKEY_PASSWORD:?set it to random letters and digits}
      --dir /data --appendonly yes --appendfsync always --save "" --maxmemory 1gb --maxmemory-policy noeviction
    restart: unless-stopped
    read_only: true
    cap_drop: [ALL]
    volumes: ["store:/data"]
    networks: [store]

  head:
    environment:
      OMNI_STORE: redis://:${VALKEY_PASSWORD}@valkey:6379
    networks: [default, store]

networks:
  store: {internal: true}

volumes:
  store:
