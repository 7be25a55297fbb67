{{- if and (include "kubeplug.sharedNeeds" . | fromJson).draDrivers .Values.dra.admissionPolicy -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata: {{- include "kubeplug.clusterMetadata" . | nindent 2 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [resource.k8s.io]
        apiVersions: ["*"]
        resources: [resourceslices]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-kubeplug
      expression: request.userInfo.username == "system:serviceaccount:{{ .Release.Namespace }}:{{ include "kubeplug.name" . }}"
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    {{- /* A slice's nodeName cannot change, so one of the two objects is enough. */}}
    - name: slice
      expression: 'request.operation == "DELETE" ? oldObject : object'
  validations:
    - expression: variables.node != ""
      message: kubeplug's service account may change ResourceSlices only with the token of a pod on a node
      reason: Forbidden
    - expression: variables.slice.spec.?nodeName.orValue("") == variables.node
      messageExpression: '"kubeplug on the node " + variables.node + " may change only the ResourceSlices of that node"'
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata: {{- include "kubeplug.clusterMetadata" . | nindent 2 }}
spec:
  policyName: {{ include "kubeplug.clusterName" . }}
  validationActions: [Deny]
{{- end }}
