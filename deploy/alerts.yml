# Prometheus alert rules for kvtide. Each keeps the labels of its target, such as the pod.
groups:
  - name: kvtide
    rules:
      - alert: KvtideFeatureOff
        expr: max without (engine) (vllm:kvtide_feature_info{state="off", cause!=""}) == 1
        labels: {severity: warning}
        annotations:
          summary: "kvtide runs without {{ $labels.feature }}: {{ $labels.cause }}"

      - alert: KvtideSlowFirstTokens
        # Set the 60 s to half of your clients' time-out.
        expr: >
          histogram_quantile(
            0.9, sum without (engine) (rate(vllm:time_to_first_token_seconds_bucket[10m]))
          ) > 60
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: A tenth of the requests wait over a minute for a first token. Add a tier or a replica.

      - alert: KvtideHostTierStalled
        expr: vllm:kvtide_host_stalled == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: A copy has not ended, so this rank serves without its tiers. Check the device, and restart.

      - alert: KvtideHostCopiesFail
        expr: increase(vllm:kvtide_host_failed_copies_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Copies between the device and the host fail, which costs hits. The log has the error.

      - alert: KvtideDiskTierStalled
        expr: vllm:kvtide_disk_stalled == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: A read from the disk has not ended, so this rank serves without the disk tier.

      - alert: KvtideDiskFails
        # One fault, such as a damaged block, heals by itself.
        expr: increase(vllm:kvtide_disk_failed_jobs_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The disk tier keeps failing, which costs hits. The log has the error.

      - alert: KvtideCacheTooSmall
        expr: >
          sum without (engine, cause) (rate(vllm:kvtide_missed_tokens_total{cause="evicted"}[1h]))
          / sum without (engine) (rate(vllm:prefix_cache_queries_total[1h])) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over a fifth of the prompt tokens were evicted and computed again. Add or enlarge a tier.

      - alert: KvtideTurnsChangeRank
        expr: >
          sum without (engine, cause) (rate(vllm:kvtide_missed_tokens_total{cause="other_rank"}[1h]))
          / sum without (engine) (rate(vllm:prefix_cache_queries_total[1h])) > 0.2
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Over a fifth of the prompt tokens missed because another rank had them.

      - alert: KvtidePlacementFails
        expr: increase(vllm:kvtide_placed_requests_total{outcome="failed"}[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: Placement fails, so vLLM chooses ranks and turns miss their history. The log has the error.

      - alert: KvtideHitsLessThanLru
        expr: >
          (
            sum without (engine, cause) (rate(vllm:kvtide_missed_tokens_total[1h]))
            + sum without (engine, scale) (rate(vllm:kvtide_lru_hit_tokens_total{scale="1"}[1h]))
          ) / sum without (engine) (rate(vllm:prefix_cache_queries_total[1h])) > 1.05
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: 'LRU would hit five points more of this traffic. Check its hints and priorities, or set "eviction": "lru".'
