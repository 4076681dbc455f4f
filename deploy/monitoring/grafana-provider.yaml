apiVersion: 1
providers:
  - name: pdserve
    type: file
    options:
      path: /etc/dashboards
