# For `promtool test rules`. The pod `well` has the same series as `ill`, and must raise nothing.
rule_files: [../../deploy/alerts.yml]
evaluation_interval: 1m
tests:
  - interval: 1m
    input_series:
      - {series: 'vllm:kvtide_feature_info{pod="ill",engine="0",feature="dedup",state="off",cause="a connector"}', values: 1x120}
      - {series: 'vllm:kvtide_feature_info{pod="ill",engine="1",feature="dedup",state="off",cause="a connector"}', values: 1x120}
      - {series: 'vllm:kvtide_feature_info{pod="well",engine="0",feature="dedup",state="on"}', values: 1x120}
      - {series: 'vllm:kvtide_feature_info{pod="well",engine="0",feature="disk_tier",state="off",cause="ended"}', values: 0x120}
      - {series: 'vllm:kvtide_feature_info{pod="well",engine="0",feature="host_tier",state="off"}', values: 1x120}

      - {series: 'vllm:time_to_first_token_seconds_bucket{pod="ill",engine="0",le="40.0"}', values: 0+80x120}
      - {series: 'vllm:time_to_first_token_seconds_bucket{pod="ill",engine="0",le="160.0"}', values: 0+100x120}
      - {series: 'vllm:time_to_first_token_seconds_bucket{pod="ill",engine="0",le="+Inf"}', values: 0+100x120}
      - {series: 'vllm:time_to_first_token_seconds_bucket{pod="well",engine="0",le="40.0"}', values: 0+95x120}
      - {series: 'vllm:time_to_first_token_seconds_bucket{pod="well",engine="0",le="160.0"}', values: 0+100x120}
      - {series: 'vllm:time_to_first_token_seconds_bucket{pod="well",engine="0",le="+Inf"}', values: 0+100x120}

      - {series: 'vllm:kvtide_host_stalled{pod="ill",engine="0"}', values: 1x120}
      - {series: 'vllm:kvtide_host_stalled{pod="well",engine="0"}', values: 0x117 1x2}
      - {series: 'vllm:kvtide_disk_stalled{pod="ill",engine="0"}', values: 1x120}
      - {series: 'vllm:kvtide_disk_stalled{pod="well",engine="0"}', values: 0x117 1x2}
      - {series: 'vllm:kvtide_host_failed_copies_total{pod="ill",engine="0"}', values: 0x110 1x9}
      - {series: 'vllm:kvtide_host_failed_copies_total{pod="well",engine="0"}', values: 0x10 1x109}
      - {series: 'vllm:kvtide_disk_failed_jobs_total{pod="ill",engine="0"}', values: 0+1x120}
      - {series: 'vllm:kvtide_disk_failed_jobs_total{pod="well",engine="0"}', values: 0x110 1x9}
      - {series: 'vllm:kvtide_placed_requests_total{pod="ill",engine="0",outcome="failed"}', values: 0+1x120}
      - {series: 'vllm:kvtide_placed_requests_total{pod="well",engine="0",outcome="stayed"}', values: 0+1x120}

      - {series: 'vllm:prefix_cache_queries_total{pod="ill",engine="0"}', values: 0+100x120}
      - {series: 'vllm:kvtide_missed_tokens_total{pod="ill",engine="0",cause="evicted"}', values: 0+25x120}
      - {series: 'vllm:kvtide_missed_tokens_total{pod="ill",engine="0",cause="other_rank"}', values: 0+25x120}
      - {series: 'vllm:kvtide_lru_hit_tokens_total{pod="ill",engine="0",scale="1"}', values: 0+60x120}
      - {series: 'vllm:prefix_cache_queries_total{pod="well",engine="0"}', values: 0+100x120}
      - {series: 'vllm:kvtide_missed_tokens_total{pod="well",engine="0",cause="evicted"}', values: 0+15x120}
      - {series: 'vllm:kvtide_missed_tokens_total{pod="well",engine="0",cause="other_rank"}', values: 0+15x120}
      - {series: 'vllm:kvtide_missed_tokens_total{pod="well",engine="0",cause="never_seen"}', values: 0+30x120}
      - {series: 'vllm:kvtide_lru_hit_tokens_total{pod="well",engine="0",scale="1"}', values: 0+42x120}
      - {series: 'vllm:kvtide_lru_hit_tokens_total{pod="well",engine="0",scale="2"}', values: 0+90x120}
    promql_expr_test:
      - expr: count by (alertname, pod) (ALERTS{alertstate="firing"})
        eval_time: 120m
        exp_samples:
          - {labels: '{alertname="KvtideFeatureOff",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideSlowFirstTokens",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideHostTierStalled",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideHostCopiesFail",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideDiskTierStalled",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideDiskFails",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideCacheTooSmall",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideTurnsChangeRank",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtidePlacementFails",pod="ill"}', value: 1}
          - {labels: '{alertname="KvtideHitsLessThanLru",pod="ill"}', value: 1}
    alert_rule_test:
      - alertname: KvtideFeatureOff
        eval_time: 1m
        exp_alerts:
          - exp_labels: {pod: ill, feature: dedup, state: "off", cause: a connector, severity: warning}
            exp_annotations: {summary: "kvtide runs without dedup: a connector"}
