# Three ranks serve the checkpoint on the claim "model". Readers connect to spaces-0.spaces:7400.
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
apiVersion: batch/v1
kind: Job
metadata:
  name: spaces
spec:
  completionMode: Indexed
  completions: 3
  parallelism: 3
  # A rank cannot rejoin a running space, so the ranks fail, and are started again, together.
  backoffLimit: 0
  template:
    metadata:
      labels:
        app: spaces
    spec:
      subdomain: spaces
      restartPolicy: Never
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
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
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
          readinessProbe:
            grpc: { port: 7400 }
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
