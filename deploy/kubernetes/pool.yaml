# A pool that clients call as Client("patchwire:50051", token=...). First:
#   kubectl create secret generic patchwire --from-literal=token=...
apiVersion: apps/v1
kind: Deployment
metadata:
  name: patchwire
spec:
  selector:
    matchLabels: {app: patchwire}
  template:
    metadata:
      labels: {app: patchwire}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      # More than the drain's delay and its 20 seconds.
      terminationGracePeriodSeconds: 35
      automountServiceAccountToken: false
      # A Service named patchwire would otherwise set variables that start with PATCHWIRE_.
      enableServiceLinks: false
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: patchwire}
      containers:
        - name: patchwire
          image: patchwire:0.1.0
          env:
            - {name: PATCHWIRE_TOKEN_FILE, value: /etc/patchwire/token}
            - {name: PATCHWIRE_DRAIN_DELAY_SECONDS, value: "5"}
            - {name: PATCHWIRE_SHARED_MEMORY, value: "0"}
          ports:
            - {name: grpc, containerPort: 50051}
            - {name: metrics, containerPort: 9090}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {cpu: "4", memory: 8Gi}
          readinessProbe:
            grpc: {port: 50052}
            periodSeconds: 2
          livenessProbe:
            grpc: {port: 50052}
            initialDelaySeconds: 30
            timeoutSeconds: 5
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: token, mountPath: /etc/patchwire, readOnly: true}
            - {name: spool, mountPath: /tmp}
      volumes:
        - {name: token, secret: {secretName: patchwire}}
        # A sizeLimit would not see spooled uploads, which have no name. PATCHWIRE_MAX_SPOOL_BYTES bounds them, at 16Gi.
        - {name: spool, emptyDir: {}}
---
# Headless, so that its name gives every pod's address and the SDK balances call by call.
apiVersion: v1
kind: Service
metadata:
  name: patchwire
spec:
  clusterIP: None
  selector: {app: patchwire}
  ports:
    - {name: grpc, port: 50051, targetPort: grpc, appProtocol: grpc}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: patchwire
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: patchwire}
  minReplicas: 2
  maxReplicas: 100
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: patchwire
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: patchwire}
