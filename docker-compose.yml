# Written by `baygo deploy`, which overwrites this file.
#
#   docker compose up                                Grafana at http://127.0.0.1:3000
#   docker compose run --rm operator status .        how every agent stands
#   docker compose run --rm operator study list .    the studies that have been submitted
#
name: baygo-demo
x-baygo: &id001
  image: baygo-demo:small
  pull_policy: never
  read_only: true
  tmpfs:
    - /tmp
  cap_drop:
    - ALL
  security_opt:
    - no-new-privileges:true
services:
  keys:
    <<: *id001
    build:
      context: '.'
      dockerfile: deploy/Dockerfile
      args:
        EXTRAS: ''
        MEMBERS: '8'
    pull_policy: build
    command:
      - deploy
      - keys
      - /etc/baygo/network.toml
      - /keys
    network_mode: none
    healthcheck:
      disable: true
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - keys_key:/keys/authority
      - operator_key:/keys/operator
      - a1_key:/keys/1
      - a2_key:/keys/2
      - a3_key:/keys/3
      - a4_key:/keys/4
      - a5_key:/keys/5
      - a6_key:/keys/6
      - a7_key:/keys/7
      - a8_key:/keys/8
  a1:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a1
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a1_key:/credentials:ro
      - a1_state:/state
    networks:
      - a1_a2
      - a1_a4
      - a1_a7
      - a1_prometheus
  a2:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a2
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a2_key:/credentials:ro
      - a2_state:/state
    networks:
      - a1_a2
      - a2_a3
      - a2_a6
      - a2_prometheus
  a3:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a3
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a3_key:/credentials:ro
      - a3_state:/state
    networks:
      - a2_a3
      - a3_a4
      - a3_prometheus
  a4:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a4
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a4_key:/credentials:ro
      - a4_state:/state
    networks:
      - a1_a4
      - a3_a4
      - a4_a5
      - a4_prometheus
  a5:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a5
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a5_key:/credentials:ro
      - a5_state:/state
    networks:
      - a4_a5
      - a5_a6
      - a5_prometheus
  a6:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a6
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a6_key:/credentials:ro
      - a6_state:/state
    networks:
      - a2_a6
      - a5_a6
      - a6_a7
      - a6_prometheus
  a7:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a7
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a7_key:/credentials:ro
      - a7_state:/state
    networks:
      - a1_a7
      - a6_a7
      - a7_a8
      - a7_prometheus
  a8:
    <<: *id001
    command:
      - agent
      - /etc/baygo/network.toml
      - --id=a8
      - --state=/state
      - --min-rows=1
      - --approve=all
    depends_on:
      keys:
        condition: service_completed_successfully
    restart: unless-stopped
    stop_grace_period: '30s'
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - a8_key:/credentials:ro
      - a8_state:/state
    networks:
      - a7_a8
      - a8_prometheus
  operator:
    <<: *id001
    profiles:
      - operator
    command:
      - status
      - /etc/baygo/network.toml
    healthcheck:
      disable: true
    volumes:
      - ./deploy/network:/etc/baygo:ro
      - operator_key:/credentials:ro
    networks:
      - a1_prometheus
      - a2_prometheus
      - a3_prometheus
      - a4_prometheus
      - a5_prometheus
      - a6_prometheus
      - a7_prometheus
      - a8_prometheus
  prometheus:
    image: prom/prometheus:v2.53.4
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - prometheus_state:/prometheus
    networks:
      - default
      - a1_prometheus
      - a2_prometheus
      - a3_prometheus
      - a4_prometheus
      - a5_prometheus
      - a6_prometheus
      - a7_prometheus
      - a8_prometheus
    sysctls:
      net.ipv4.ip_forward: '0'
    healthcheck:
      test:
        - CMD
        - promtool
        - query
        - instant
        - http://127.0.0.1:9090
        - '1'
      interval: '10s'
      start_period: '60s'
  grafana:
    image: grafana/grafana:11.6.3
    cap_drop:
      - ALL
    security_opt:
      - no-new-privileges:true
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: 'true'
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: 'true'
      GF_AUTH_BASIC_ENABLED: 'false'
      GF_ANALYTICS_REPORTING_ENABLED: 'false'
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/provisioning/dashboards/baygo.json
    volumes:
      - ./deploy/grafana/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/dashboards:/etc/grafana/provisioning/dashboards:ro
      - grafana_state:/var/lib/grafana
    healthcheck:
      test:
        - CMD
        - wget
        - -q
        - -O
        - /dev/null
        - http://127.0.0.1:3000/api/health
      interval: '10s'
      start_period: '60s'
networks:
  default: {}
  a1_a2:
    internal: true
    ipam:
      config:
        - subnet: 10.234.166.120/29
  a1_a4:
    internal: true
    ipam:
      config:
        - subnet: 10.234.143.208/29
  a1_a7:
    internal: true
    ipam:
      config:
        - subnet: 10.234.2.0/29
  a1_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.38.232/29
  a2_a3:
    internal: true
    ipam:
      config:
        - subnet: 10.234.93.184/29
  a2_a6:
    internal: true
    ipam:
      config:
        - subnet: 10.234.249.192/29
  a2_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.177.104/29
  a3_a4:
    internal: true
    ipam:
      config:
        - subnet: 10.234.203.136/29
  a3_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.210.16/29
  a4_a5:
    internal: true
    ipam:
      config:
        - subnet: 10.234.138.240/29
  a4_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.158.104/29
  a5_a6:
    internal: true
    ipam:
      config:
        - subnet: 10.234.60.8/29
  a5_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.253.16/29
  a6_a7:
    internal: true
    ipam:
      config:
        - subnet: 10.234.199.200/29
  a6_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.106.144/29
  a7_a8:
    internal: true
    ipam:
      config:
        - subnet: 10.234.16.104/29
  a7_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.9.232/29
  a8_prometheus:
    internal: true
    ipam:
      config:
        - subnet: 10.234.242.96/29
volumes:
  keys_key: {}
  operator_key: {}
  a1_key: {}
  a2_key: {}
  a3_key: {}
  a4_key: {}
  a5_key: {}
  a6_key: {}
  a7_key: {}
  a8_key: {}
  a1_state: {}
  a2_state: {}
  a3_state: {}
  a4_state: {}
  a5_state: {}
  a6_state: {}
  a7_state: {}
  a8_state: {}
  prometheus_state: {}
  grafana_state: {}
