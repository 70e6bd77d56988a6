# Written by `baygo deploy`, which overwrites this file.
apiVersion: 1
providers:
  - name: baygo
    type: file
    options:
      path: /etc/grafana/provisioning/dashboards
