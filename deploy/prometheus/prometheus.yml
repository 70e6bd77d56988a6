# Written by `baygo deploy`, which overwrites this file.
rule_files:
  - alerts.yml
scrape_configs:
  - job_name: baygo-demo
    scrape_interval: '5s'
    honor_labels: true
    static_configs:
      - targets:
          - a1:9701
        labels:
          agent: a1
          service: baygo
      - targets:
          - a2:9701
        labels:
          agent: a2
          service: baygo
      - targets:
          - a3:9701
        labels:
          agent: a3
          service: baygo
      - targets:
          - a4:9701
        labels:
          agent: a4
          service: baygo
      - targets:
          - a5:9701
        labels:
          agent: a5
          service: baygo
      - targets:
          - a6:9701
        labels:
          agent: a6
          service: baygo
      - targets:
          - a7:9701
        labels:
          agent: a7
          service: baygo
      - targets:
          - a8:9701
        labels:
          agent: a8
          service: baygo
