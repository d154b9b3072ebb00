# A signing fleet on Kubernetes 1.30 or later. docs/fleet.md has the commands that make its secrets.
# Bring your own Redis, an image built from the Dockerfile, and an Ingress with TLS in front of the Service.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hlokiln-api
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: hlokiln, role: api}
  template:
    metadata:
      labels: {app: hlokiln, role: api}
    spec:
      # Kubernetes would otherwise set HLOKILN_PORT, for the Service of that name, to a value that is not a port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      # This covers the pause before SIGTERM, and then --drain-seconds once for requests and once for jobs.
      terminationGracePeriodSeconds: 80
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: hlokiln, role: api}
      containers:
        - name: api
          image: hlokiln:0.1.0
          args:
            - serve
            - --workers=0
            - --signing-key=/keys/api.key
            - --tokens-file=/tokens/tokens.json
            - --cache-bytes=4000000000
            - --job-memory-bytes=2000000000
            - --drain-seconds=30
          envFrom:
            - secretRef: {name: hlokiln-settings}
          ports:
            - {name: http, containerPort: 8000}
          # Only readiness depends on Redis. A node never needs a restart to get over an outage.
          startupProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 2, failureThreshold: 60}
          livenessProbe: {httpGet: {path: /healthz, port: http}, periodSeconds: 10, timeoutSeconds: 5}
          # A failover is over before the third failure, so the nodes stay in the Service and serve hits from memory.
          readinessProbe: {httpGet: {path: /readyz, port: http}, periodSeconds: 6, timeoutSeconds: 6}
          lifecycle:
            # The Service needs a moment to stop sending requests to a pod that is being deleted.
            preStop: {sleep: {seconds: 5}}
          resources:
            requests: {cpu: "1", memory: 6Gi}
            limits: {memory: 6Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tokens, mountPath: /tokens, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: keys, secret: {secretName: hlokiln-api-key, defaultMode: 288}} # The mode is 0440.
        - {name: tokens, secret: {secretName: hlokiln-tokens, defaultMode: 288}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: hlokiln
spec:
  selector: {app: hlokiln, role: api}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: hlokiln-api
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: hlokiln, role: api}
---
# A worker node has no port, and so no probes. The alerts notice a fleet whose workers have stopped.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: hlokiln-worker
spec:
  selector:
    matchLabels: {app: hlokiln, role: worker}
  template:
    metadata:
      labels: {app: hlokiln, role: worker}
    spec:
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 10001, seccompProfile: {type: RuntimeDefault}}
      terminationGracePeriodSeconds: 130
      containers:
        - name: worker
          image: hlokiln:0.1.0
          args:
            - worker
            - --workers=2
            - --signing-key=/keys/worker.key
            - --signed-jobs-only
            - --job-memory-bytes=3500000000
            - --drain-seconds=120
          envFrom:
            - secretRef: {name: hlokiln-settings}
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: keys, secret: {secretName: hlokiln-worker-key, defaultMode: 288}}
        - {name: tmp, emptyDir: {}}
---
# This aims at one pod for every four jobs that wait or run. examples/alerts.yml records the metric, and an adapter such
# as prometheus-adapter must offer it as an external metric.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: hlokiln-worker
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: hlokiln-worker}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: External
      external:
        metric: {name: hlokiln_queue_depth}
        target: {type: AverageValue, averageValue: "4"}
