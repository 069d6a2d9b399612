# PATCHWIRE_TOKEN=... docker compose -f deploy/compose.yaml up --build
services:
  patchwire:
    build:
      context: ..
    image: patchwire:0.1.0
    environment:
      PATCHWIRE_TOKEN: ${PATCHWIRE_TOKEN:?set it to the token that clients will send}
    ports:
      - 127.0.0.1:50051:50051
      - 127.0.0.1:9090:9090
    # The number of workers and the memory budget follow from these two.
    cpus: 2
    mem_limit: 8g
    read_only: true
    volumes:
      # Uploads are spooled here. A tmpfs would count them as memory.
      - /tmp
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 30s
    restart: unless-stopped
