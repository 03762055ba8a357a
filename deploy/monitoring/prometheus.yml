global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  # One target for each cluster: any of its routers answers for all of it, and needs no key.
  # On Kubernetes name the head, as in twinpool-blue-head-svc.default.svc:8000. The `twinpool`
  # Service hides a head that is not ready, and may stand for two clusters.
  - job_name: twinpool
    static_configs:
      - targets: ["127.0.0.1:8000"]
