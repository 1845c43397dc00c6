rule_files:
  - alerts.yml

scrape_configs:
  - job_name: gate
    scheme: https
    # A reader's token. Without one, private repositories are left out.
    authorization:
      credentials_file: gate.token
    static_configs:
      - targets: [gate.example.org]
