# Prometheus rules for the metrics of Quorate's daemon, which `metrics.port` turns on.
groups:
  - name: quorate
    rules:
      - alert: QuorateNoApiServer
        expr: sum by (instance) (quorate_backend_ready) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} reaches no ready API server. Run `quorate doctor`."}
      - alert: QuorateApiServerDown
        expr: max by (server) (quorate_backend_ready) == 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "No node has the API server {{ $labels.server }} as ready."}
      - alert: QuorateVirtualIpUnheld
        expr: sum by (address) (quorate_virtual_ip_held) == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: "No control plane holds {{ $labels.address }}."}
      - alert: QuorateCertificateExpiring
        expr: quorate_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        for: 1h
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.path }} on {{ $labels.instance }} expires within two weeks. See `quorate certs`."}
      - alert: QuorateBackupFailing
        expr: quorate_backup_failing == 1
        for: 30m
        labels: {severity: warning}
        annotations: {summary: "Backups fail on {{ $labels.instance }}. `quorate status` gives the cause."}
      - alert: QuorateBackupsOld
        expr: min(time() - quorate_backup_last_success_timestamp_seconds - 2 * quorate_backup_period_seconds) > 0
        for: 15m
        labels: {severity: critical}
        annotations: {summary: "No control plane has taken a backup for two periods."}
