// One deployment of steptrain, in a resource group of its own. main.parameters.json maps azd's variables to these.
targetScope = 'subscription'

@minLength(1)
@maxLength(64)
param environmentName string

@description('A region that offers Flex Consumption.')
@minLength(1)
param location string

@description('Whether uploaded code may run. It runs with the identity of the app.')
param allowCode bool = false

@description('The most instances that train at once. Each runs one step at a time.')
@minValue(1)
@maxValue(1000)
param maxInstances int = 4

@description('2048 has one core, and 4096 two. The smallest size cannot hold PyTorch.')
@allowed([2048, 4096])
param memoryMB int = 4096

@description('Instances kept ready for orchestrators and steps. With 0 a step may start cold; more are billed while idle.')
@minValue(0)
param alwaysReady int = 0

@description('More app settings, by name. Provisioning removes any that were set in another way.')
@secure()
param settings object = {}

@description('A monthly amount in the currency of the bill, or 0 for no alert.')
@minValue(0)
param budget int = 0

@description('Who gets the alert. A budget needs it.')
param budgetEmail string = ''

@description('Azure refuses to move the start of a budget, so it is an output too, which azd hands back.')
param budgetStart string = ''

@description('Leave this alone: utcNow() is allowed only as a default.')
param thisMonth string = utcNow('yyyy-MM-01')

@description('Whether to add an Azure ML workspace with a GPU cluster.')
param azureML bool = false

param gpuSize string = 'Standard_NC4as_T4_v3'

@minValue(1)
param gpuNodes int = 4

@description('The GPUs on a node, or 0 to look the size up in azureml.bicep.')
@minValue(0)
param gpusPerNode int = 0

var suffix = uniqueString(subscription().id, environmentName, location)
var tags = { 'azd-env-name': environmentName }
var firstMonth = empty(budgetStart) ? thisMonth : budgetStart

resource group 'Microsoft.Resources/resourceGroups@2024-03-01' = {
  name: 'rg-${environmentName}'
  location: location
  tags: tags
}

module foundation 'foundation.bicep' = {
  name: 'foundation'
  scope: group
  params: { suffix: suffix, location: location, tags: tags }
}

module ml 'azureml.bicep' = if (azureML) {
  name: 'azureml'
  scope: group
  params: {
    suffix: suffix
    location: location
    tags: tags
    gpuSize: gpuSize
    gpuNodes: gpuNodes
    gpusPerNode: gpusPerNode
    appPrincipalId: foundation.outputs.principalId
    insightsId: foundation.outputs.insightsId
    storeAccount: foundation.outputs.storageName
    storeContainer: foundation.outputs.storeContainer
  }
}

var mlSettings = azureML ? ml!.outputs.settings : {}

module app 'app.bicep' = {
  name: 'app'
  scope: group
  params: {
    suffix: suffix
    location: location
    tags: tags
    identityId: foundation.outputs.identityId
    packageContainerUrl: foundation.outputs.packageContainerUrl
    maxInstances: maxInstances
    memoryMB: memoryMB
    alwaysReady: alwaysReady
    settings: union(foundation.outputs.settings, mlSettings, { STEPTRAIN_ALLOW_CODE: allowCode ? '1' : '0' }, settings)
  }
}

module alert 'budget.bicep' = if (budget > 0) {
  name: 'budget'
  scope: group
  params: { amount: budget, email: budgetEmail, firstMonth: firstMonth }
}

// azd keeps these in its environment.
output AZURE_RESOURCE_GROUP string = group.name
output APP_NAME string = app.outputs.name
output APP_URL string = app.outputs.url
output DEPLOY_BUDGET_START string = budget > 0 ? firstMonth : budgetStart
