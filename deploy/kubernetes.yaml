# One node with four data-parallel ranks, a host tier and a disk tier. It needs Kubernetes 1.30.
# Set the image, the model, the sizes and the storage class to your own.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: chat
spec:
  serviceName: chat
  # More replicas need a router that keeps a conversation on one of them.
  replicas: 1
  selector:
    matchLabels:
      app: chat
  template:
    metadata:
      labels:
        app: chat
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "8000"
    spec:
      # A Service named `vllm` would otherwise set VLLM_PORT, which vLLM reads as its own.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # This covers the hook's sleep and --shutdown-timeout, with time to exit.
      terminationGracePeriodSeconds: 160
      securityContext:
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: vllm
          image: registry.example/kvtide:0.2.0
          command: [vllm, serve]
          args:
            - Qwen/Qwen3-32B-FP8
            - --port=8000
            - --data-parallel-size=4
            # With several API servers, vLLM fails the running requests when it is told to stop.
            - --api-server-count=1
            # In this time the requests finish, and the most valued blocks go to the disk.
            - --shutdown-timeout=120
            - --kv-cache-backend=kvtide
            - --kv-cache-backend-config
            - '{"host": "150GiB", "disk": "2TiB", "disk_path": "/data/kvtide"}'
          env:
            # These are on the volume too, so that a restart neither downloads nor compiles again.
            - name: HF_HOME
              value: /data/huggingface
            - name: VLLM_CACHE_ROOT
              value: /data/vllm
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "16"
            limits:
              nvidia.com/gpu: "4"
              # Each rank pins all of `host`. The rest is for vLLM and /dev/shm.
              memory: 720Gi
          securityContext:
            allowPrivilegeEscalation: false
          # A first start has half an hour to download and compile.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # A needless restart loses the device's and the host's caches, so this one is patient.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 15
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # The Service stops sending requests before vLLM starts to refuse them.
            preStop:
              sleep: {seconds: 10}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 16Gi}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        # This must give a local disk. A replaced pod then returns to its node, and to its cache.
        storageClassName: local-nvme
        resources:
          requests:
            storage: 2200Gi
---
apiVersion: v1
kind: Service
metadata:
  name: chat
spec:
  selector:
    app: chat
  ports:
    - {name: http, port: 8000, targetPort: http}
