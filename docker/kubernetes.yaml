# Three ranks serve the checkpoint on the claim "model". Readers connect to spaces-0.spaces:7400.
# It needs Kubernetes 1.28 or later.
# Push the image where the cluster can pull it, name it below, and then:
#
#   kubectl create secret generic spaces --from-literal=token=$(openssl rand -hex 16)
#   kubectl apply -f docker/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: spaces
spec:
  clusterIP: None
  # The ranks look rank 0 up before any of them is ready.
  publishNotReadyAddresses: true
  selector:
    app: spaces
  ports:
    - { name: grpc, port: 7400 }
---
# A rank cannot rejoin a running space, so when one is lost, all are started again: the lost one by
# the StatefulSet, and the others by their liveness probes. A Job would stop at the first failure.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: spaces
spec:
  serviceName: spaces
  replicas: 3
  # No rank is ready until all have started.
  podManagementPolicy: Parallel
  # One new rank among old ones may never start. After a change: kubectl delete pods -l app=spaces
  updateStrategy: { type: OnDelete }
  selector:
    matchLabels:
      app: spaces
  template:
    metadata:
      labels:
        app: spaces
    spec:
      # The Service's name would otherwise put SPACES_PORT=tcp://... in place of the image's port.
      enableServiceLinks: false
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: rank
          image: tensor-spaces
          args: [serve, /model]
          env:
            - name: RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - { name: WORLD_SIZE, value: "3" }
            - { name: MASTER_ADDR, value: spaces-0.spaces }
            - { name: MASTER_PORT, value: "29500" }
            - name: SPACES_ADVERTISE
              valueFrom:
                fieldRef: { fieldPath: status.podIP }
            - name: SPACES_TOKEN
              valueFrom:
                secretKeyRef: { name: spaces, key: token }
          ports:
            - { name: grpc, containerPort: 7400 }
          # An hour to load the checkpoint and meet the other ranks. The port is encrypted, and
          # Kubernetes' gRPC probes speak only clear text.
          startupProbe:
            tcpSocket: { port: 7400 }
            periodSeconds: 5
            failureThreshold: 720
          livenessProbe:
            exec:
              command: [python, /opt/spaces/healthcheck.py, --all-ranks]
            periodSeconds: 10
            timeoutSeconds: 20
          readinessProbe:
            tcpSocket: { port: 7400 }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: model, mountPath: /model, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: model
          persistentVolumeClaim: { claimName: model, readOnly: true }
        - name: tmp
          emptyDir: {}
